"""Sparse Jacobians: structure.py finds them in a plain function, and plan.py solves with them."""

from curvature._linear.sparse.plan import Plan, Sparse, plan_for
from curvature._linear.sparse.programs import with_leaves_fixed
from curvature._linear.sparse.structure import Structure, find_structure
from curvature._linear.sparse.terms import SHORT
