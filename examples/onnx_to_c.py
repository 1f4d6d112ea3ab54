"""Turn an ONNX model with one float input and output into a C program. Needs `tensorweld[onnx]`.

python onnx_to_c.py MODEL.onnx && cc main.c model.o -lm -o model && ./model < input.raw
"""

import argparse
import math
import sys
from pathlib import Path

import tensorweld as tw
import tensorweld.onnx

PROGRAM = """\
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static float input[{inputs}], output[{outputs}];

int main(void) {{
    if (fread(input, sizeof input, 1, stdin) != 1) {{
        fputs("the input is {inputs} raw floats\\n", stderr);
        return 1;
    }}
    void *scratch = malloc(model_scratch_bytes() + 1);
    if (!scratch || model(scratch, input, output) != 0) return 1;
    for (size_t n = 0; n < {outputs}; n++) printf("%.9g\\n", output[n]);
    free(scratch);
    return 0;
}}
"""


def convert(path: str) -> None:
    model = tensorweld.onnx.load(path)
    inputs, outputs = model.get_inputs(), model.get_outputs()
    if [[port.type for port in ports] for ports in (inputs, outputs)] != [["tensor(float)"]] * 2:
        sys.exit("error: this example takes models with one float input and one float output")
    shape = [size if isinstance(size, int) else 1 for size in inputs[0].shape or ()]
    example = tw.zeros(shape, dtype=tw.float32)
    tw.export(model, example, path="model")
    Path("main.c").write_text(PROGRAM.format(inputs=math.prod(shape), outputs=model(example).size))
    print(f"wrote model.o, model.h and main.c, for an input of shape {shape}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="an ONNX file; its free sizes are taken to be 1")
    try:
        convert(parser.parse_args().model)
    except (tw.TensorweldError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
