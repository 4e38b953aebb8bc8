from ..result import Result as Result
from ..result import measure as measure
from ..result import open_result as open_result
