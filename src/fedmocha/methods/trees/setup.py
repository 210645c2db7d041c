"""What every device is sent for a stage of trees."""

from dataclasses import replace

from fedmocha.coordinator.stage import Stage
from fedmocha.methods.trees.messages import TreeSettings
from fedmocha.methods.trees.terms import loss_for
from fedmocha.protocol.messages import Setup
from fedmocha.protocol.outline import Features, Schema


def trees_setup(stage: Stage, schema: Schema, key: int) -> Setup[TreeSettings]:
    return replace(
        stage.setup(schema, key, TreeSettings(stage.baseline or "")),
        features=Features("standard", trend=stage.candidates[0].trend is not False),
        loss=loss_for(schema),
        parents=(-1,) * len(stage.held_out) if stage.tuning else stage.parents,
    )
