"""Polynomials as dictionaries: `2ab + 3` is `{(a, b): 2, (): 3}`, where a and b are numbers."""

Monomial = tuple[int, ...]
Polynomial = dict[Monomial, float]


def constant(number: float) -> Polynomial:
    return {(): number} if number else {}


def unknown(name: int) -> Polynomial:
    return {(name,): 1}


def add(a: Polynomial, b: Polynomial, factor: float = 1) -> Polynomial:
    """`a + factor * b`."""
    total = dict(a)
    for monomial, coefficient in b.items():
        total[monomial] = total.get(monomial, 0) + factor * coefficient
        if not total[monomial]:
            del total[monomial]
    return total


def subtract(a: Polynomial, b: Polynomial) -> Polynomial:
    return add(a, b, -1)


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for left, factor in a.items():
        total = add(total, {tuple(sorted(left + right)): c for right, c in b.items()}, factor)
    return total


def leading(polynomial: Polynomial) -> Monomial:
    return max(polynomial, key=lambda monomial: (len(monomial), monomial[::-1]))


def divide(a: Polynomial, b: Polynomial) -> Polynomial | None:
    """`a / b`, if that has whole coefficients and leaves no rest."""
    quotient: Polynomial = {}
    divisor = leading(b)
    while a:
        first = leading(a)
        factors = list(first)
        for name in divisor:
            if name not in factors:
                return None
            factors.remove(name)
        if a[first] % b[divisor]:
            return None
        term = {tuple(factors): a[first] // b[divisor]}
        quotient, a = add(quotient, term), subtract(a, multiply(term, b))
    return quotient


def substitute(polynomial: Polynomial, name: int, value: Polynomial) -> Polynomial:
    """With `value` in place of the unknown `name`."""
    total: Polynomial = {}
    for names, coefficient in polynomial.items():
        term = {tuple(other for other in names if other != name): coefficient}
        for _ in range(names.count(name)):
            term = multiply(term, value)
        total = add(total, term)
    return total
