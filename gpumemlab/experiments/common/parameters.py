from ..methods import method_name as method_name

Amount = int | float | str
