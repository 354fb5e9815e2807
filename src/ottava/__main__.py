"""`python -m ottava` is the `ottava` command."""

from ottava._cli import main

if __name__ == "__main__":
    main()
