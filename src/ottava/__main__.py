"""`python -m ottava` is the `ottava` command."""

from ottava._tools.cli import main

if __name__ == "__main__":
    main()
