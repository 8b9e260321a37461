"""Activation changes the names that the table lists, and no others."""

import json
import sys

import pytest

# It prints the names that changed though the table lacks them, and those in the table that did not change.
COMPARE = """
    import _signal, importlib.machinery, json, sys, types
    import torch, torch._dynamo.variables.builder, torch._inductor.compile_fx, triton.runtime.jit
    import accelerate.utils.modeling, transformers.core_model_loading, transformers.modeling_utils
    import neargpu
    from neargpu.client.activation import activated
    from neargpu.client.pytorch import patches
    from neargpu.pool.models import protect_models

    WATCHED = "torch", "triton", "accelerate", "transformers", "importlib", "_signal"
    modules = [each for name, each in sys.modules.items() if name.partition(".")[0] in WATCHED]
    classes = [each for module in modules for each in vars(module).values() if issubclass(type(each), type)]
    owners = {id(each): each for each in (*modules, *classes)}

    def snapshot():
        return {(key, name): value for key, owner in owners.items() for name, value in vars(owner).items()}

    places = {}
    for target in patches.MAY_BE_ABSENT:
        if target.startswith("bitsandbytes"):  # test_outside_libraries.py has it, and needs each of those patches
            continue
        owner, name = patches.locate(target)
        places[id(owner), name], owners[id(owner)] = target, owner
    before = snapshot()
    registry = activated()
    registry.index_of((registry.targets[0][0], "a second device"))
    protect_models(registry)
    torch.ones(1, device="cuda")
    exec(sys.argv[1])
    after = snapshot()
    changed = {place for place, value in after.items() if place not in before or before[place] is not value}
    listed = {id(after[place]) for place in changed & places.keys() if callable(after[place])}
    unlisted = [
        f"{owners[key].__name__}.{name}"
        for key, name in changed - places.keys()
        if id(after[key, name]) not in listed and not isinstance(after[key, name], types.ModuleType)
    ]
    print(json.dumps([sorted(unlisted), sorted(places[place] for place in places.keys() - changed)]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Triton")
def test_activation_changes_just_what_the_table_lists(borrower, script, on_cpu_lender):
    for library in ("accelerate", "transformers"):
        pytest.importorskip(library)
    stray = "torch.nn.Module.eval = print"  # to show that the comparison can fail
    process = borrower.spawn(sys.executable, script(COMPARE), stray)
    printed, errors = process.communicate()
    assert process.returncode == 0, errors
    unlisted, unchanged = json.loads(printed)
    assert unlisted == ["Module.eval"]
    # The first two are replaced only while a pool's task loads a model, and the last only for an NVIDIA lender.
    assert unchanged == ["get_default_dtype", "set_default_dtype", *["version.cuda"] * on_cpu_lender]


def test_a_name_that_is_not_in_the_table_or_not_in_pytorch_is_refused(cuda, monkeypatch):
    import torch

    from neargpu.client.pytorch import patches

    with pytest.raises(KeyError, match=r"nn\.Module\.eval"):
        patches.put("nn.Module.eval", print)
    monkeypatch.delattr(torch.cuda, "ipc_collect")
    with pytest.raises(AttributeError, match=r"torch\.cuda\.ipc_collect"):
        patches.replace("cuda.ipc_collect", print)


def test_each_private_name_that_is_replaced_is_one_that_this_pytorch_calls(cuda, monkeypatch):
    from neargpu.client.pytorch import patches

    assert patches.names_out_of_use() == []
    monkeypatch.setitem(patches.TABLE, patches._BENEATH, "_C._cuda_lazyBeginning")
    assert patches.names_out_of_use() == ["_C._cuda_lazyBeginning"]
