"""Parses a written number into an exact value."""

import re
from dataclasses import dataclass
from fractions import Fraction

# A leading zero marks an identifier, such as a postcode. The bounds keep a reply from requesting a huge computation.
_DECIMAL = r"(?:(?:[1-9]\d{0,2}(?:,\d{3}){1,30}|[1-9]\d{0,99}|0)(?:\.\d{1,100})?|\.\d{1,100})(?:e[-+]?\d{1,3})?"
_NUMBER = re.compile(
    rf"""(?P<sign>[-+]?) (?P<prefix>[$€£¥₹]?) \s? (?P<inner_sign>-?)
    (?: (?P<numerator>{_DECIMAL}) (?: \s?/\s? (?P<denominator>{_DECIMAL}) )?
      | \\frac\{{(?P<upper>-?{_DECIMAL})\}}\{{(?P<lower>{_DECIMAL})\}} )
    \s? (?P<suffix>[%$€£¥₹]?)""",
    re.VERBOSE | re.ASCII,
)
_NUMBER_IN_TEXT = re.compile(r"(?:(?<![\w)])-)?[$€£]?(?<![\d.])\d+(?:,\d{3})*(?:\.\d+)?(?:/\d+)?")


@dataclass(frozen=True, slots=True)
class Number:
    value: Fraction
    symbol: str
    """A currency symbol, `%`, or empty."""

    def matches(self, other: Number) -> bool:
        """A currency symbol may be omitted. A percent sign may not."""
        symbols = {self.symbol, other.symbol}
        return self.value == other.value and (len(symbols) == 1 or ("" in symbols and "%" not in symbols))


def parse_number(text: str) -> Number | None:
    """None unless all of the lower-case `text` is one integer, decimal or fraction."""
    parts = _NUMBER.fullmatch(text)
    if parts is None or (parts["sign"] and parts["inner_sign"]):
        return None
    numerator = Fraction((parts["numerator"] or parts["upper"]).replace(",", ""))
    denominator = Fraction((parts["denominator"] or parts["lower"] or "1").replace(",", ""))
    if not denominator:
        return None
    sign = -1 if "-" in (parts["sign"], parts["inner_sign"]) else 1
    return Number(sign * numerator / denominator, parts["prefix"] + parts["suffix"])


def find_last_number(text: str) -> str | None:
    numbers = _NUMBER_IN_TEXT.findall(text.replace("\N{MINUS SIGN}", "-"))
    return numbers[-1] if numbers else None
