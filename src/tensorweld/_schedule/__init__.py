"""How stages run: the choices that there are, who makes them, and the steps that result."""
