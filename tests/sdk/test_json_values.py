import datetime
import decimal
import json

import pytest

from kernel_pool import InvalidRequest, sdk


def test_a_value_survives_json():
    value = {"a": (1, {2}), 3: [b"\0", datetime.date(2020, 1, 2), decimal.Decimal("1.10"), 2**70]}
    assert sdk.decode_value(json.loads(json.dumps(sdk.encode_value(value)))) == value


def test_what_does_not_fit_is_refused():
    with pytest.raises(InvalidRequest, match="holds a object"):
        sdk.encode_value([object()])
    with pytest.raises(InvalidRequest, match="malformed"):
        sdk.decode_value({"$": "date", "v": "never"})
