from ..programs.analyse.page_map import page_map as page_map
from .explorer import explore as explore
from .what_if import what_if_heap as what_if_heap
from .what_if import what_if_plan as what_if_plan
from .what_if import what_if_request as what_if_request
