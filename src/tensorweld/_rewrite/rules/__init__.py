"""The built-in rules. Where several fit one node, the first listed wins."""

from tensorweld._rewrite.rules import algebra, constants, one_hot, scatter, select, views

BEFORE_GRADIENT = (select.select_first,)
BUILT_IN = (
    *constants.RULES,
    *views.RULES,
    *algebra.RULES,
    *scatter.RULES,
    select.select_first,
    one_hot.one_hot_to_gather,
)
