"""The code of a made-up owner. It runs in their interpreter, so it is written for Python 3.7."""

from pathlib import Path

PROJECT = Path(__file__).parent
