"""How stages run on a CPU: regions, tiles, index lists, register blocks, layouts and memory."""
