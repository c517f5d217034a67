"""Reading the forecaster's tables."""

import datetime
import re

import numpy as np
import pytest

pd = pytest.importorskip("pandas")

from fluidc.recipes.forecasting.design import Design
from fluidc.recipes.forecasting.model import Forecaster
from fluidc.recipes.forecasting.steps import Step
from fluidc.recipes.forecasting.tables import cells, table

DAYS = [datetime.date(2021, 3, 1) + datetime.timedelta(n) for n in range(20)]
ROWS = [
    (shop, day, base + n / 4)
    for shop, base in (("NA", -2), ("Zoë", 1000))
    for n, day in enumerate(DAYS)
]


@pytest.fixture
def read(tmp_path):
    def read(text, options=None, **settings):
        (path := tmp_path / "t.csv").write_text(text, encoding="utf-8")
        usual = {"time": "day", "target": "sold", "horizon": 2}
        usual["series"] = ["shop"] if "shop" in text.lower() else []
        settings = vars(Forecaster.settings_type()) | usual | settings
        return table.Table(path, settings, table.Options(**(options or {})))

    return read


def csv(rows=ROWS, mark=",", date="%Y-%m-%d", number=str, header=("shop", "day", "sold")):
    lines = [header, *((shop, day.strftime(date), number(sold)) for shop, day, sold in rows)]
    return "".join(mark.join(line) + "\n" for line in lines)


def one_series(times, values=None):
    values = range(len(times)) if values is None else values
    return "day;sold\n" + "".join(f"{t};{v}\n" for t, v in zip(times, values, strict=True))


def next_times(found):
    return found.as_text(found.times_at(found.panel.after(found.panel.ends))).ravel().tolist()


def european(value):
    return f"{value:,}".translate(str.maketrans(",.", ".,"))


FORMS = {
    "clean": csv(),
    "newest first": csv(ROWS[::-1]),
    "title and empty rows": "\ufeffSales by shop,,\n\nsep=,\n" + csv().replace("\nZ", "\n,,\n \nZ"),
    "headings": csv(header=(" Shop", "DAY ", '"sold"')).replace("\n", ",\r\n"),
    "one decomposed name": csv().replace("Zoë", " Zoe\u0308 ", 1),
    "European": csv(mark=";", date="%d.%m.%Y", number=european),
    "American": csv(date="%m/%d/%y", number=lambda value: f'"{value:,}"'),
    "spaces in numbers": csv(mark="\t", number=lambda v: f"{v:,}".replace(",", "\u202f")),
    "typographic": csv(mark="|", number=lambda v: f"{v:.6E}".replace("-", "\u2212")),
    **{
        date: csv(mark=";", date=date)
        for date in (
            "%Y%m%d",
            "%A, %B %d, %Y",
            "%d-%b-%y",
            "%Y年%m月%d日",
            "%Y-%m-%dT00:00:00.000Z",
        )
    },
    "twelve-hour clock": csv(date="%m/%d/%Y 12:00:00 AM"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_as_people_save_it(read, form):
    found = read(FORMS[form])
    expected = np.pad(
        np.reshape([row[2] for row in ROWS], (2, -1)), [(0, 0), (0, 2)], constant_values=np.nan
    )
    np.testing.assert_array_equal(found.panel.target, expected.ravel())
    assert found.names["shop"].tolist() == ["NA", "Zoë"]
    assert next_times(found) == ["2021-03-21", "2021-03-22"] * 2


@pytest.mark.parametrize(
    "times, step, following",
    [
        (["2020-11", "2020-12", "2021-01"], "1 month", ["2021-02-01", "2021-03-01"]),
        (["2019-12-31", "2020-01-31", "2020-02-29"], "1 month", ["2020-03-31", "2020-04-30"]),
        (["2020-11-30", "2020-12-30"], "1 month", ["2021-01-30", "2021-02-28"]),
        (
            ["2021-01-29", "2021-02-26", "2021-03-31", "2021-04-29"],
            "1 month",
            ["2021-05-29", "2021-06-29"],
        ),
        (["202011", "202012", "202101"], "1 month", ["2021-02-01", "2021-03-01"]),
        (["Nov 2020", "Dec 2020"], "1 month", ["2021-01-01", "2021-02-01"]),
        (["2020Q3", "2020-Q4", "Q1 2021"], "1 quarter", ["2021-04-01", "2021-07-01"]),
        (["1701-06-30", "1702-06-30", "1703-06-30"], "1 year", ["1704-06-30", "1705-06-30"]),
        (["2020-W52", "2020-W53", "2021-W01"], "1 week", ["2021-01-11", "2021-01-18"]),
        (["2021-01-04", "2021-02-01", "2021-03-01"], "4 weeks", ["2021-03-29", "2021-04-26"]),
        (["1998", "1999", "2000"], "1", [2001, 2002]),
        (["-10", "0", "10", "30"], "10", [40, 50]),
        (
            [day for day in DAYS if day.weekday() < 5],
            "1 day (Mon Tue Wed Thu Fri)",
            ["2021-03-22", "2021-03-23"],
        ),
        (
            ["2021-03-01 23:30", "2021-03-02"],
            "30 minutes",
            ["2021-03-02T00:30:00", "2021-03-02T01:00:00"],
        ),
        (
            ["2021-03-01 09:00", "2021-03-02 09:00"],
            "1 day",
            ["2021-03-03T09:00:00", "2021-03-04T09:00:00"],
        ),
        # Across a change of the clocks.
        (
            ["2021-10-31T02:00+02:00", "2021-10-31T02:00+01:00", "2021-10-31T03:00+01:00"],
            "1 hour",
            ["2021-10-31T03:00:00Z", "2021-10-31T04:00:00Z"],
        ),
        (
            ["2021-10-31T02:00+02:00", "2021-11-01T02:00+01:00"],
            "1 day",
            ["2021-11-02T02:00:00", "2021-11-03T02:00:00"],
        ),
    ],
)
def test_the_step_and_the_times_to_come(read, times, step, following):
    found = read(one_series(times))
    assert (str(found.step), next_times(found)) == (step, following)


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "expected a table, but it is empty"),
        ("day,sold\n,\n", "no rows below the header"),
        (
            "Title\ndate,sold\n1,2\n",
            "t.csv:2: expected a column 'day', but the header has 'date', 'sold'",
        ),
        ("day,sold,sold\n1,2,3\n", "2 columns are called 'sold'"),
        ("Title\nday,sold\n1,2\n2,2,5\n", "t.csv:4: the header has 2 cells, but this row has 3"),
        ('day,sold\n1,2\n2,"3\n', "t.csv:3: a quote is opened"),
        (
            one_series([1, 2, 1]),
            "t.csv:4: '1' in the column 'day' repeats the time of line 2, a duplicate; if the",
        ),
        (csv(ROWS + ROWS[:1]), "the series 'NA' can have one row for each"),
        (
            one_series(["01/02/2021", "01/03/2021"]),
            "it may be 2021-02-01 or 2021-01-02; add --date-format '%d/%m/%Y'",
        ),
        (
            one_series(["13/02/2021", "14/02/2021", "02/15/2021"]),
            "t.csv:4: '02/15/2021' in the column 'day' is not a date",
        ),
        (one_series(["2021-02-01", "today"]), "'today' in the column 'day' is not a date"),
        (one_series(["Jan-49", "Feb-49"]), "either century"),
        (one_series(["2021-03-01 10:00Z", "2021-03-01 11:00"]), "has no time zone"),
        (csv() + "Total,,7\n", "t.csv:42: '' in the column 'day' is not a date"),
        (
            one_series([1, 2], ["1.234", "987"]),
            "t.csv:2: '1.234' in the column 'sold' may have a decimal mark",
        ),
        ('day,sold\n1,"1,234"\n2,5\n', "--decimal"),
        (
            one_series([1, 2, 3], ["1,5", "2,5", "3.5"]),
            "t.csv:4: '3.5' in the column 'sold' is not a number",
        ),
        *(
            (one_series([1, 2], [1, text]), "is not a number")
            for text in ("inf", "5 kg", "10²", "1_0", "#DIV/0!", "(3)")
        ),
        (one_series([1, 2], [1, "1e999"]), "beyond the limit"),
        (one_series([1, 2], ["", "NA"]), "the column 'sold' is empty"),
        (one_series([1]), "no series has more than one reading"),
        (
            one_series([0, 10, 20, 25, *range(30, 200, 10)]),
            "t.csv:5: '25' in the column 'day' is not a whole number of steps of 10",
        ),
        (
            one_series([*DAYS, "2201-03-21"]),
            "t.csv:22: '2201-03-21' in the column 'day' ends the longest of many gaps",
        ),
        (csv().replace("Zoë", "zoë.", 1), "'zoë.' in the column 'shop' looks like 'Zoë'"),
        (csv().replace("Zoë", "", 1), "must name a series"),
        (csv().replace("Zoë", "\x1b[1mZoë", 1), "control character"),
        (csv() + "new,2021-03-01,NA\n", "the series 'new' has no value of 'sold'"),
    ],
    ids=lambda value: re.sub(r"\W+", " ", value)[-20:],
)
def test_a_doubt_gets_a_message(read, text, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(text)


def test_options_settle_doubts(read):
    text = one_series(["01/02/2021", "01/03/2021"], ["1.234", "987"])
    found = read(text, {"date_format": "%d/%m/%Y", "decimal": ","})
    assert found.panel.target[:2].tolist() == [1234, 987] and next_times(found)[0] == "2021-04-01"
    found = read(text, {"date_format": "%m/%d/%Y", "decimal": "."})
    assert found.panel.target[:2].tolist() == [1.234, 987] and next_times(found)[0] == "2021-01-04"
    assert read("day,sold\n1,1.234\n2,5\n").panel.target[0] == 1.234


def test_gaps_are_unknown_or_zero(read):
    text = "shop,day,sold\na,0,NA\na,1,5\na,2,6\na,3,\na,5,7\na,6,NA\nb,6,1\nb,7,2\n"
    nan = np.nan
    np.testing.assert_equal(read(text).panel.target, [5, 6, nan, nan, 7, nan, nan, 1, 2, nan, nan])
    zeros = read(text, gaps="zero")
    np.testing.assert_equal(zeros.panel.target, [5, 6, 0, 0, 7, 0, 0, nan, nan, 1, 2, nan, nan])
    assert next_times(zeros) == [8, 9, 8, 9]


def test_columns_that_are_known_ahead(read):
    text = "day,sold,sale,heat\n1,5,yes,20\n2,6,no,\n3,,TRUE,\n"
    with pytest.raises(ValueError, match="'sale' is known ahead, but the series lacks it for 4"):
        read(text, known=["sale"]).refuse_unknown_future()
    found = read(text + "4,,0,\n5,,1,\n", known=["sale"], past=["heat"])
    found.refuse_unknown_future()
    nan = np.nan
    np.testing.assert_equal(
        found.panel.values.T, [[5, 6, nan, nan], [20, nan, nan, nan], [1, 0, 1, 0]]
    )


@pytest.mark.parametrize(
    "step, times, message",
    [
        (Step("day"), [44256, 44257], "is a plain number, but the forecaster was trained on dates"),
        (Step("month"), DAYS, "is in the same step of 1 month as line 2"),
        (Step("day", 1, "1111100"), DAYS, "'2021-03-06' in the column 'day' is not a whole number"),
        (Step("day"), DAYS[::7], "at steps of 1 day, 80% of the readings are missing"),
    ],
)
def test_a_table_must_have_the_steps_of_training(read, step, times, message):
    with pytest.raises(ValueError, match=message):
        read(one_series(times), design=Design(step))


def test_limits(read, monkeypatch):
    with pytest.raises(ValueError, match="but the limit is 100,000,000"):
        read(one_series([1, 2, 3, 10**14]), gaps="zero")
    monkeypatch.setattr(cells, "MOST_ROWS", 30)
    with pytest.raises(ValueError, match="a table may have 30 rows"):
        read(csv())
