"""`regress` on one small frame, where a job would cost several times the arithmetic.

The rows become one batch, which both passes read, and no model is made. This words no errors: at anything out of the
ordinary it gives up, and the job then does the work or says what is wrong.
"""

from contextlib import suppress
from functools import lru_cache
from typing import cast

from ..core.state import State, state_of
from ..covariance.kinds import Covariance
from ..covariance.second_pass import Learned
from ..data.formulas.formula import Plan
from ..data.tables import Table
from ..data.values import Data
from ..effects.effect_sums import EffectsBatch, EffectSums
from ..errors import StreamolsError
from ..inference.regression import Regression
from ..inference.result import Result, fits_behind
from ..io.rereading import Rereading
from ..io.source import ReadOptions, Source
from ..models.ols import OLS
from ..store.schema import Schema
from .learning import Request, prepare

_MOST_ROWS = 2**16
_NO_OPTIONS = ReadOptions()


@lru_cache(maxsize=64, typed=True)
def _planned(formula: str, weights: Data, **settings: Data) -> tuple[Schema, Learned]:
    """A blank schema, and how the rows are made. `prepare` refuses instruments and several targets."""
    request = Request(formula=Plan(formula).text, weights=weights)
    spec = (learning := prepare(cast(Source, None), OLS(**settings), request, with_rows=False)).model.spec
    return Schema(spec), Learned(spec, learning.columns, str(spec.target), formula, weights, (), {})


def regress_at_once(data: Data, formula: str, covariance: Covariance, **settings: Data) -> Result | None:
    """The result, or None to leave it to the job. `settings` are `weights`, and those of `OLS`."""
    with suppress(StreamolsError, TypeError):  # the second is for an argument that cannot be hashed
        if isinstance(data, list | tuple) or not 0 < (table := Table(data)).length <= _MOST_ROWS:
            return None
        schema, learned = _planned(formula, **settings)
        if not table.positions.keys() >= {*learned.columns, *(required := covariance.columns)}:
            return None
        state: State
        if isinstance(batch := learned.batch(table), EffectsBatch):
            state, dropped = EffectSums.blank(schema.spec.effects).with_rows(batch, batch.keys)
            dropped = batch.gaps + dropped
        else:
            state, dropped = state_of(batch)
        schema = schema.joined(batch.names, batch.ledger + dropped, has_rows=False)
        if not (solution := schema.solve(state)).df_resid > 0:
            return None
        schema.design.refuse_absent_baselines(solution.known)
        learned = learned._replace(required=required).for_fit(solution)
        rows = Rereading(data, _NO_OPTIONS, learned)
        if fits := fits_behind(fit := Regression(solution, schema, covariance, solution.known, rows=rows)):
            sums = {each.solution: covariance.needs(each.solution) for each in fits}
            scoring = learned.scoring(sums, covariance.time)
            scoring.score(table, batch, ("", ()))
            if scoring.index.has_keyless:  # such rows were learned here, and the job leaves them out
                return None
            scoring.index.refuse_twins()
            for each, total in zip(fits, scoring.sums, strict=True):
                each.meat = covariance.meat(each.solution, total, scoring.index)
        return Result(fit)
    return None
