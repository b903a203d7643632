"""The types of the parameters that several commands have."""

from collections.abc import Sequence
from typing import Annotated

from cyclopts import Parameter

Repeated = Annotated[Sequence[str], Parameter(negative=(), show_default=False, json_list=False)]
Flag = Annotated[bool, Parameter(negative=(), show_default=False)]
