from html.parser import HTMLParser

import pandas as pd
from pyspark.sql import Row

import sparknorm
from sparknorm.cli.reports.page import evaluation_page
from tests.models.support import loans


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.sources = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.sources += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_a_page_holds_its_pictures_and_keeps_text_as_text():
    odd = r"<i>a & $\b$"
    frame = loans().rename(columns={"town": odd, "repaid": "<u>"})
    model = sparknorm.fit(frame, label="<u>", max_epochs=1)
    frame.loc[0, "<u>"] = "<b>"
    drift = model.drift(frame, bins=True).astype(object)
    rows = [Row(**row) for row in drift.where(drift.notna(), None).to_dict("records")]
    importance = pd.DataFrame({"column": ["years", odd], "importance": [0.25, 0.5]})
    page = Page(evaluation_page(model.evaluate(frame), {"Model": odd}, rows, importance).decode())
    assert not page.tags & {"i", "u", "b", "script"}
    assert page.texts.count(odd) == 3
    assert page.texts.index("0.5") < page.texts.index("0.25")
    assert [source[:22] for source in page.sources] == ["data:image/png;base64,"] * 2
