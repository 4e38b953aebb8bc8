"""The former place of `curves`, until the package's face names the new one."""

from ..curve import curves as curves
