"""Writes the C++ blocks of Markdown pages into one source file, each as a function's body."""

import json
import re
import sys
from pathlib import Path

# What the code captures in lambdas, which globals cannot be.
LOCALS = "std::shared_ptr<MyModel> block"

out, *pages = map(Path, sys.argv[1:])
includes, functions = ['#include "surroundings.h"'], []
for page in pages:
    text = page.read_text(encoding="utf-8")
    for block in re.finditer(r"^```cpp\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        includes += re.findall(r"^#include.*", block[1], re.MULTILINE)
        body = re.sub(r"^#include.*", "", block[1], flags=re.MULTILINE)
        line = text.count("\n", 0, block.start(1)) + 1
        where = f"#line {line} {json.dumps(str(page), ensure_ascii=False)}"
        functions.append(f"void block_{len(functions)}({LOCALS}) {{\n{where}\n{body}}}")
if not functions:
    sys.exit("The pages have no C++ blocks.")
out.write_text("\n".join([*includes, *functions, ""]), encoding="utf-8")
