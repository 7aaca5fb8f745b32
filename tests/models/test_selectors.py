import pytest
from hypothesis import given
from hypothesis import strategies as st

from opparity.models.catalog.documented import DOCUMENTED
from opparity.models.ids import format_id, parse_id, split_id
from opparity.models.selectors import SelectorError, match_selector, select_ids

sizes = st.integers(0, 999)
shapes = st.lists(sizes | st.none() | st.booleans(), max_size=5).map(tuple)
non_list_values = st.integers() | st.floats(allow_nan=False) | st.booleans() | st.none() | shapes
values = non_list_values | st.lists(non_list_values)


@given(st.dictionaries(st.from_regex("[a-z_]{1,8}", fullmatch=True), values | st.just("relaxed")))
def test_id_round_trips_its_parameters(params):
    # Compare reprs, because False == 0.
    assert repr(parse_id(format_id("op", params))) == repr(("op", params))


@given(st.sampled_from(DOCUMENTED), st.data())
def test_any_subset_of_keys_selects_its_case(case, data):
    op, params = split_id(case)
    subset = data.draw(st.lists(st.sampled_from(list(params.items())), unique=True))
    selector = format_id(op, dict(subset))
    selected_ids = select_ids([selector], DOCUMENTED)
    assert case in selected_ids or selected_ids == [selector]
    assert all(dict(subset).items() <= split_id(case_id)[1].items() for case_id in selected_ids)


@given(st.text())
def test_any_text_selects_a_case_or_raises_selector_error(text):
    try:
        assert select_ids([text], DOCUMENTED)
    except SelectorError as error:
        assert str(error)


def test_exact_id_selects_only_that_case():
    assert all(match_selector(case, DOCUMENTED) == [case] for case in DOCUMENTED)


def test_glob_with_keys_selects_the_matching_case():
    assert select_ids(["*pool2d/ceil_mode=1,dtype=f16"], DOCUMENTED) == [DOCUMENTED[0]]


@pytest.mark.parametrize(
    ("selector", "suggestion"),
    [("flor", "'floor'"), ("floor/dtpye=f16", "'dtype'"), ("floor/dtype=fp16", "'f16'")],
)
def test_typo_error_suggests_the_closest_name(selector, suggestion):
    with pytest.raises(SelectorError, match=f"did you mean {suggestion}"):
        select_ids([selector], DOCUMENTED)
