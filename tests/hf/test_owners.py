"""Which of a Trainer's attributes are the library's own."""

import dis


def test_all_that_trainers_methods_assign_is_ignored_and_what_a_subclass_adds_is_not():
    from transformers import Trainer

    from phalanx_train.hf.owners import Owner

    class Subclass(Trainer):
        def __init__(self):
            self.baseline = self.model = None

    owner = Owner.of(Subclass())
    assigned = {each.argval for each in dis.get_instructions(Trainer.__init__) if each.opname == "STORE_ATTR"}
    assert {"model", "args"} < assigned <= owner.ignored
    assert owner.items() == [("baseline", None)]
