from ..definition import skippable as skippable
