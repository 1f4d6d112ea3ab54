"""Draws optimiser.svg beside this file. It needs Graphviz's `dot`."""

import subprocess
from pathlib import Path

import tensorweld as tw
from tensorweld import nn

builder = tw.GraphBuilder()
x, bucket = builder.dense_input("x", 32), builder.dense_input("bucket", dtype=tw.int32)
hidden = nn.relu(builder.affine("layer", 32, 8 * 16)(x))
graph = builder.build(outputs={"hidden": nn.select(hidden, bucket, buckets=8)})
picture = Path(__file__).with_suffix(".svg")
subprocess.run(["dot", "-Tsvg", "-o", picture], input=graph.plan().dot(), text=True, check=True)
