"""A seeded random walk in the real Label Studio.

FOURCLICK_WALK_ACTIONS sets the number of actions of each of the four walks, and FOURCLICK_WALK_SEED their seed.
"""

import os

import pytest

from tests.support.editor_project import EditorProject
from tests.support.editor_walk import ScriptWalk, StockWalk

SEED = int(os.environ.get("FOURCLICK_WALK_SEED", "1"))


@pytest.mark.parametrize(("walk_type", "default_action_count"), [(ScriptWalk, 40), (StockWalk, 6)])
def test_random_walk_saves_exactly_the_expected_polygons(browser, running_stack, walk_type, default_action_count):
    action_count = int(os.environ.get("FOURCLICK_WALK_ACTIONS", default_action_count))
    with EditorProject(browser, running_stack, script=walk_type is ScriptWalk) as project:
        for auto_accept in (False, True):
            action_counts = walk_type(project, auto_accept, 2 * SEED + auto_accept).run(action_count)
            print(f"{walk_type.__name__}, auto_accept={auto_accept}: {dict(action_counts.most_common())}")
