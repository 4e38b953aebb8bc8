"""The former place of `compare`, until the package's face names the new one."""

from ..comparison import compare as compare
