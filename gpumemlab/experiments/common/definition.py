from ..definition import Experiment as Experiment
from ..definition import Parameters as Parameters
from ..definition import Row as Row
