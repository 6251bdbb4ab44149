"""The time of one exported step here, and its size on a Cortex-M4."""

import re
import subprocess
import tempfile
from pathlib import Path

import dcontrol as dc
from plants import cartpole

from .timing import header, row

DRIVER = """
#include <stdio.h>
#include <time.h>
#include "controller.h"
int main(void) {
    controller_state state;
    float y[4] = {0.1f, 2.0f, 0.3f, -1.0f}, u[1];
    controller_init(&state, y);
    clock_t start = clock();
    for (int k = 0; k < 200000; ++k) {
        y[1] = 0.001f * (float)(k % 6000);
        controller_step(&state, y, 0, 0, u);
    }
    printf("%g %u", 5.0 * (double)(clock() - start) / CLOCKS_PER_SEC, (unsigned)sizeof state);
}
"""
ARM = "-mcpu=cortex-m4 -mfloat-abi=hard -mfpu=fpv4-sp-d16 -Os -fstack-usage"


def main() -> None:
    header("cart-pole policy", "step (us)", "flash without libm (bytes)", "state", "stack")
    for task in (cartpole.task(), cartpole.positions_task()):
        policy = dc.train(task, effort=0.1, stabilize=False, progress=False).policy
        with tempfile.TemporaryDirectory() as folder:

            def run(line: str, folder: str = folder) -> str:
                return subprocess.check_output(line.split(), cwd=folder, text=True)

            dc.export_c(policy, folder)
            Path(folder, "main.c").write_text(DRIVER)
            run("cc -std=c99 -O2 main.c controller.c -lm")
            microseconds, state = run("./a.out").split()
            run(f"arm-none-eabi-gcc -std=c99 {ARM} -c controller.c")
            flash = run("arm-none-eabi-size controller.o").splitlines()[1].split()[0]
            frames = re.findall(r"\t(\d+)\t", Path(folder, "controller.su").read_text())
            name = type(policy.encoder).__name__
            row(name, float(microseconds), flash, state, f"at most {sum(map(int, frames))}")
