"""What every way of multiplying has in common."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from .panels import Panels
from .plan import Block, Plan, Size
from .workspace import Workspace


class Route(ABC):
    """One way to find a product's results. It owns its packing, and the layout of a workspace's arena.

    Attributes:
        largest: The largest block that it takes.
        deeper: The route that may redo a block, if this one leaves many of its results in doubt.
    """

    largest: Size
    deeper: "Route | None" = None

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    @abstractmethod
    def run(self, work: Workspace, block: Block) -> Sequence[Block]:
        """Write the results that it settles, and mark and list the others. Returns any parts that it gave up, as
        the next route would be quicker."""

    def run_with(self, panels: Panels, work: Workspace, block: Block) -> Sequence[Block]:
        """As `run`, but the columns are packed only if `panels` lacks them."""
        return self.run(work, block)

    def cost(self, block: Block, vectors: int) -> float:
        """About how many nanoseconds it needs as a `deeper` route, if this many vectors of results have a doubt."""
        return float("inf")
