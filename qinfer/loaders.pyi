from loaders import *  # noqa: F403  # for mypy: the folder `loaders` is installed as this module
