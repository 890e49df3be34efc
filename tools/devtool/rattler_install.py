"""Creates a conda-forge environment with py-rattler. Arguments: PREFIX CACHE SPEC..."""

from __future__ import annotations

import asyncio
import sys
from pathlib import Path

import rattler


async def create(prefix: Path, cache: Path, specs: list[str]) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        # rattler wants name=version=build written with spaces.
        [spec.replace("=", " ") if spec.count("=") == 2 else spec for spec in specs],
        gateway=rattler.Gateway(cache_dir=cache / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=False)


if __name__ == "__main__":
    asyncio.run(create(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
