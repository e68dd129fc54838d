"""`python cli.py ...` in a checkout is `qinfer ...`."""

from qinfer.commands import main

if __name__ == "__main__":
    main()
