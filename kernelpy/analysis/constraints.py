"""Draws conclusions from equations and inequalities between polynomials over the integers.

The method is Fourier-Motzkin elimination, with each bound rounded to an integer. It treats a product of variables as
a new variable, so two rules come first. An equation such as `x = y` is substituted into the products. And
`n * q + r = 0`, where `-n < r < n`, splits into `q = 0` and `r = 0`, which delinearises an index such as `i * n + k`.
The solver is sound, but not complete.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

Monomial = tuple[int, ...]  # the numbers of its variables, in order; the constant term has none
Terms = dict[Monomial, int]

_MAX_INEQUALITIES = 400  # elimination can square their number at each step


class Polynomial:
    __slots__ = ("terms",)

    def __init__(self, terms: Iterable[tuple[Monomial, int]]) -> None:
        total: Terms = {}
        for monomial, coefficient in terms:
            total[monomial] = total.get(monomial, 0) + coefficient
        self.terms = {monomial: coefficient for monomial, coefficient in total.items() if coefficient}

    @staticmethod
    def of(number: Polynomial | int) -> Polynomial:
        return number if isinstance(number, Polynomial) else Polynomial([((), number)])

    def __add__(self, other: Polynomial | int) -> Polynomial:
        return Polynomial([*self.terms.items(), *Polynomial.of(other).terms.items()])

    def __sub__(self, other: Polynomial | int) -> Polynomial:
        return self + other * -1

    def __mul__(self, other: Polynomial | int) -> Polynomial:
        pairs = itertools.product(self.terms.items(), Polynomial.of(other).terms.items())
        return Polynomial((tuple(sorted(x + y)), m * n) for (x, m), (y, n) in pairs)

    def substituted(self, solved: Mapping[int, Polynomial]) -> Polynomial:
        if not any(variable in solved for monomial in self.terms for variable in monomial):
            return self
        total = Polynomial.of(0)
        for monomial, coefficient in self.terms.items():
            term = Polynomial([(tuple(variable for variable in monomial if variable not in solved), coefficient)])
            for variable in filter(solved.__contains__, monomial):
                term *= solved[variable]
            total += term
        return total.substituted(solved)


class Constraints:
    def __init__(self) -> None:
        self._variables = itertools.count()
        self._strides: set[int] = set()  # the variables by which an equation may be split
        self._solved: dict[int, Polynomial] = {}
        self._equations: list[Polynomial] = []  # each is 0
        self._inequalities: list[Polynomial] = []  # each is at least 0

    def variable(self, *, may_be_stride: bool = False) -> Polynomial:
        number = next(self._variables)
        if may_be_stride:
            self._strides.add(number)
        return Polynomial([((number,), 1)])

    def assume_zero(self, polynomial: Polynomial) -> None:
        polynomial = polynomial.substituted(self._solved)
        variables = [monomial for monomial in polynomial.terms if monomial]
        is_simple = len(polynomial.terms) <= 2 and all(len(x) == abs(polynomial.terms[x]) == 1 for x in variables)
        if not (variables and is_simple):
            self._equations.append(polynomial)
            return
        unknown = next((x for x in variables if x[0] not in self._strides), variables[0])
        self._solved[unknown[0]] = Polynomial([(unknown, 1)]) - polynomial * polynomial.terms[unknown]
        self._equations, self._inequalities = (
            [each.substituted(self._solved) for each in known] for known in (self._equations, self._inequalities)
        )

    def assume_at_most(self, low: Polynomial | int, high: Polynomial | int) -> None:
        self._inequalities.append((Polynomial.of(high) - low).substituted(self._solved))

    def are_contradictory(self) -> bool:
        return _have_no_solution(self._equations, self._inequalities)

    def prove_at_most(self, low: Polynomial | int, high: Polynomial | int) -> bool:
        opposite = (Polynomial.of(low) - high - 1).substituted(self._solved)
        return _have_no_solution(self._equations, [*self._inequalities, opposite])

    def prove_zero(self, polynomial: Polynomial) -> bool:
        return self.prove_at_most(polynomial, 0) and self.prove_at_most(0, polynomial)

    def find_signs(self, polynomial: Polynomial) -> None:
        """Records that each product in `polynomial` is at least 0, if all its factors are."""
        for monomial in polynomial.substituted(self._solved).terms:
            if len(monomial) > 1 and all(self.prove_at_most(0, Polynomial([((x,), 1)])) for x in set(monomial)):
                self.assume_at_most(0, Polynomial([(monomial, 1)]))

    def split_equations(self) -> None:
        for equation in self._equations:
            for stride, quotient, remainder in self._divisions(equation):
                if self.prove_at_most(remainder, stride - 1) and self.prove_at_most(remainder * -1, stride - 1):
                    self._equations.remove(equation)
                    self.assume_zero(quotient)
                    self.assume_zero(remainder)
                    return self.split_equations()

    def _divisions(self, equation: Polynomial) -> Iterator[tuple[Polynomial, Polynomial, Polynomial]]:
        """The ways to write it as `stride * quotient + remainder`."""
        terms = equation.terms
        for variable in sorted({x for monomial in terms if len(monomial) > 1 for x in monomial} & self._strides):
            multiples = {monomial: Counter(monomial) for monomial in terms if variable in monomial}
            factors = Counter(x for x in next(iter(multiples)) if x in self._strides)
            for others in multiples.values():
                factors &= others
            scale = math.gcd(*(terms[monomial] for monomial in multiples))
            yield (
                Polynomial([(tuple(factors.elements()), scale)]),
                Polynomial((tuple((own - factors).elements()), terms[x] // scale) for x, own in multiples.items()),
                Polynomial(term for term in terms.items() if term[0] not in multiples),
            )


def _have_no_solution(equations: list[Polynomial], inequalities: list[Polynomial]) -> bool:
    zeros, rows = [each.terms for each in equations], [each.terms for each in inequalities]
    while zeros:
        equation = zeros.pop()
        divisor, constant = _divisor(equation), equation.get((), 0)
        if constant % divisor if divisor else constant:
            return True
        equation = {x: n // divisor for x, n in equation.items()}
        if unknown := next((x for x, n in equation.items() if x and abs(n) == 1), None):
            zeros, rows = (
                [_sum(row, 1, equation, -row[unknown] * equation[unknown]) if unknown in row else row for row in some]
                for some in (zeros, rows)
            )
        else:
            rows += [equation, {x: -n for x, n in equation.items()}]
    return _Elimination().refutes(rows)


class _Elimination:
    """Each row says that the sum of its terms is at least 0."""

    def __init__(self) -> None:
        self.rows: dict[frozenset[tuple[Monomial, int]], Terms] = {}  # by all but the constant
        self.bounds: defaultdict[Monomial, set[frozenset[tuple[Monomial, int]]]] = defaultdict(set)

    def refutes(self, rows: list[Terms]) -> bool:
        if not all(map(self.add, rows)):
            return True
        while 0 < len(self.rows) <= _MAX_INEQUALITIES:
            unknown = min((x for x, keys in self.bounds.items() if keys), key=self.cost)
            taken = {key: self.take(key) for key in list(self.bounds[unknown])}
            # Only opposite rows can sum to a contradiction, so the other sums may stop at the limit.
            for key, row in taken.items():
                opposite = taken.get(frozenset((x, -n) for x, n in key))
                if opposite and row.get((), 0) + opposite.get((), 0) < 0:
                    return True
            lows, highs = ([row for row in taken.values() if sign * row[unknown] > 0] for sign in (1, -1))
            for low, high in itertools.product(lows, highs):
                self.add(_sum(low, -high[unknown], high, low[unknown]))
                if len(self.rows) > _MAX_INEQUALITIES:
                    break
        return False

    def add(self, row: Terms) -> bool:
        """Returns whether the row can hold."""
        divisor = _divisor(row)
        if not divisor:
            return row.get((), 0) >= 0
        row = {x: n // divisor for x, n in row.items()} if divisor > 1 else row
        key = frozenset(term for term in row.items() if term[0])
        if key not in self.rows or row.get((), 0) < self.rows[key].get((), 0):
            self.rows[key] = row
            for unknown, _ in key:
                self.bounds[unknown].add(key)
        return True

    def take(self, key: frozenset[tuple[Monomial, int]]) -> Terms:
        for unknown, _ in key:
            self.bounds[unknown].remove(key)
        return self.rows.pop(key)

    def cost(self, unknown: Monomial) -> tuple[int, int]:
        """A variable with large coefficients on both sides goes last, since rounding tells most about it."""
        coefficients = [self.rows[key][unknown] for key in self.bounds[unknown]]
        lower = sum(n > 0 for n in coefficients)
        return max(1, min(max(coefficients), -min(coefficients))), lower * (len(coefficients) - lower)


def _divisor(terms: Terms) -> int:
    return math.gcd(*(coefficient for monomial, coefficient in terms.items() if monomial))


def _sum(a: Terms, times_a: int, b: Terms, times_b: int) -> Terms:
    return {x: n for x in a | b if (n := times_a * a.get(x, 0) + times_b * b.get(x, 0))}
