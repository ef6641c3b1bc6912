"""The op classes and builders generated from the TableGen."""

from ._tile_ops_gen import *  # noqa: F403
from ._tile_ops_gen import _Dialect  # noqa: F401
