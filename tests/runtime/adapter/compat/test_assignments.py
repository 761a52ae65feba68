from groundrod.runtime.adapter.compat.assignments import hearing_assignments


class Plain:
    count = 0


def test_an_assignment_of_the_same_value_is_heard_until_the_end():
    heard, plain = [], Plain()
    with hearing_assignments([Plain, dict], lambda *it: heard.append(it)):
        plain.count = 0
    plain.count = 1
    assert (heard, plain.count, "__setattr__" in vars(Plain)) == ([(plain, "count")], 1, False)
