"""The scripts repeat definitions so that each stands alone. Every repeat is the same text."""

import ast
import difflib
import sys
from collections import defaultdict

import pytest
from helpers import NAMES, ROOT

SAC = ["sac_lcr_mujoco", "sac_lcr_robosuite", "atc_baseline"]
DQN = ["dqn_lcr_classic", "dqn_lcr_minigrid"]
# These names mean something of their own in each script, apart from the scripts listed, which share one text.
PARTICULAR = {
    "Args": [],
    "make_env": [],
    "Agent": [SAC, DQN],
    "Network": [SAC],
    "ReplayBuffer": [SAC + DQN],
    "apply_lcr": [SAC[:2]],
    "train": [SAC[:2]],
}


def copies():
    found = defaultdict(dict)
    for script in NAMES:
        source = (ROOT / f"{script}.py").read_text()
        for node in ast.parse(source).body:
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                name, first = node.name, min(part.lineno for part in [node, *node.decorator_list])
            elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
                name, first = ast.unparse(node.value.func), node.lineno
            else:
                continue
            found[name][script] = source.splitlines(keepends=True)[first - 1 : node.end_lineno]
    return found


COPIES = copies()


@pytest.mark.parametrize("name", [name for name in COPIES if len(COPIES[name]) > 1 and PARTICULAR.get(name, True)])
def test_copies_are_identical(name):
    texts = COPIES[name]
    for first, *others in PARTICULAR.get(name, [list(texts)]):
        for other in others:
            diff = "".join(difflib.unified_diff(texts[first], texts[other], f"{first}.py", f"{other}.py"))
            assert not diff, f"{name} has drifted:\n{diff}"


@pytest.mark.parametrize("script", NAMES)
def test_scripts_import_only_their_libraries(script):
    nodes = list(ast.walk(ast.parse((ROOT / f"{script}.py").read_text())))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    allowed = {"torch", "numpy", "gymnasium", "tyro", "tensorboard", "tqdm", "robosuite", "minigrid", "ale_py", "cv2"}
    assert {module.split(".")[0] for module in modules} - sys.stdlib_module_names <= allowed
