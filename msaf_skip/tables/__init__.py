"""Read the tables that users bring, through DuckDB. The entry points are in `reader`."""
