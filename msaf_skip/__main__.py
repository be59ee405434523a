"""`python -m msaf_skip`."""

from msaf_skip.cli import main

if __name__ == "__main__":
    main()
