import sys
import tempfile
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tools"))
from devtool.layers import layer_errors

SOUND_TREE = {
    "include/zeroshard/engine.h": "",
    "src/base/fail.h": "#include <string>\n",
    "src/optim/optimizer.h": '#include "base/fail.h"\n',
    "src/engine/state.h": '#include <zeroshard/engine.h>\n#include "optim/optimizer.h"\n',
    "tests/engine/state_test.cpp": "",
    "tests/gpu/streams_test.cpp": "",
}


def errors_with(files):
    with tempfile.TemporaryDirectory() as root:
        for name, text in {**SOUND_TREE, **files}.items():
            Path(root, name).parent.mkdir(parents=True, exist_ok=True)
            Path(root, name).write_text(text)
        return layer_errors(Path(root))


class Layers(unittest.TestCase):
    def test_a_sound_tree_passes(self):
        self.assertEqual(errors_with({}), [])

    def test_an_include_upwards_or_sideways_is_named_with_its_line(self):
        for header in (
            '"engine/state.h"',
            "<engine/state.h>",
            '"../engine/state.h"',
            "<zeroshard/engine.h>",
            '"optim/optimizer.h"',
        ):
            with self.subTest(header):
                (error,) = errors_with({"src/checkpoint/save.cpp": f"\n#  include {header}\n"})
                self.assertIn("src/checkpoint/save.cpp:2: checkpoint includes", error)

    def test_a_file_in_no_layer_is_named(self):
        for name in ("src/disk/store.cpp", "include/zeroshard/disk.h"):
            (error,) = errors_with({name: ""})
            self.assertIn(f"{name} is in no layer", error)

    def test_a_test_without_a_source_is_named(self):
        (error,) = errors_with({"tests/engine/traps_test.cpp": ""})
        self.assertIn("there is no src/engine/traps.cpp", error)


if __name__ == "__main__":
    unittest.main()
