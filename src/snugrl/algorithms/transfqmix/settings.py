"""TransfQMIX's hyperparameters."""

from __future__ import annotations

from typing import Annotated

from pydantic import Field

from snugrl.algorithms.qmix.settings import QMIXSettings
from snugrl.config.algorithms import Abilities, NetSettings
from snugrl.config.fields import MAX_ITEMS, PositiveCount, Width

Entities = Annotated[tuple[tuple[Width, Width], ...], Field(max_length=MAX_ITEMS)]
_SHAPES = ("entities", "state_entities", "heads", "depth")


class TransfQMIXSettings(QMIXSettings):
    """The hyperparameters of `transfqmix`. The width of its transformers is the last of `net.hidden`."""

    abilities = Abilities(off_policy=True, multi_agent=True, critic=False, recurrence="built-in", actions="discrete")
    fixed_settings = (*QMIXSettings.fixed_settings, *_SHAPES)
    network_settings = (*QMIXSettings.network_settings, *_SHAPES)
    team_settings = (*QMIXSettings.team_settings, "algo.state_entities", "net.hidden")

    entities: Entities = ()
    """Cuts a vector observation into entities, as `[[count,size],...]`. Uncut, a vector is one, as is a table's row."""
    state_entities: Entities = ()
    """The same for the global state."""
    heads: Annotated[PositiveCount, Field(le=64)] = 4
    """Attention heads."""
    depth: Annotated[PositiveCount, Field(le=32)] = 2
    """Transformer blocks, in the agents' network and in the mixer."""

    def check_network(self, net: NetSettings) -> None:
        if self.mixer != "qmix":
            raise ValueError("algo.mixer: transfqmix has its own. Leave it out, or use qmix.")
        if net.recurrent != "none" or net.encoder or len(net.hidden) > 1:
            raise ValueError(
                "transfqmix's transformer is its encoder, its hidden layers and its memory. "
                "Give one width as net.hidden, and leave out net.recurrent and net.encoder."
            )
        super().check_network(net)
