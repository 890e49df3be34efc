"""Compares a folder that zeroshard has written with the one that the stock library writes."""

import json

import safetensors
import torch

import zeroshard as zs


def files_in(folder, skipping=()):
    names = (str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_file())
    return sorted(name for name in names if not name.startswith(skipping))


def tensors_in(path):
    if path.suffix == ".bin":
        return torch.load(path, weights_only=True), None
    with safetensors.safe_open(path, "pt") as file:
        return {name: file.get_tensor(name) for name in file.offset_keys()}, file.metadata()


def _contents(path):
    """PEFT writes its sets in any order."""

    def ordered(entries):
        sets = ("target_modules", "exclude_modules")
        return {
            k: sorted(v) if k in sets and isinstance(v, list) else v for k, v in entries.items()
        }

    data = path.read_bytes()
    is_json = path.suffix == ".json"
    return json.loads(data, object_hook=ordered, parse_constant=str) if is_json else data


def assert_same_tensors(ours, stock, tolerance=0):
    assert set(ours) == set(stock), sorted(set(ours) ^ set(stock))[:6]
    for name, expected in stock.items():
        torch.testing.assert_close(
            ours[name].cpu(),
            expected.cpu(),
            atol=tolerance,
            rtol=0,
            equal_nan=True,
            msg=lambda text, name=name: f"{name}: {text}",
        )


def assert_same(ours, stock, tolerance=0, skipping=()):
    names = files_in(stock, skipping)
    assert files_in(ours, skipping) == names, (files_in(ours), names)
    for name in names:
        if name.endswith((".safetensors", "model.bin")):
            (found, metadata), (expected, wanted) = (tensors_in(f / name) for f in (ours, stock))
            assert metadata == wanted, name
            assert_same_tensors(found, expected, tolerance)
        elif name != "training_args.bin":
            found, expected = _contents(ours / name), _contents(stock / name)
            assert found == expected, (name, found, expected)


def first_rank(write):
    """Collective. Runs `write` on rank 0, with ordinary tensors, while the others wait."""
    if zs.rank() == 0:
        with zs.ZeroInit.Pause():
            write()
    zs.Mesh().any(False)
