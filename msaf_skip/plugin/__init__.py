"""The only package that imports or patches MSAF. `patches` applies every change."""
