"""Count listening logs into skip profiles. The entry points are in `profiles`."""
