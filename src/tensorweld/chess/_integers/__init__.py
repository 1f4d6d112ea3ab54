"""A network as an engine has it: where its integers lie in the file, and the steps it takes."""
