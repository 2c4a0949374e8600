"""This module lets `python -m kobento` run the command."""

from kobento.cli import main

if __name__ == "__main__":
    main()
