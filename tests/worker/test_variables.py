"""The attributes that are saved without being given to State, as a resumed script gets them."""

import copy
import textwrap

import torch

from tests.worker import test_checks

run = test_checks.run

MAKES = """
class Curriculum:
    def __init__(self):
        self.level, self.part, self.pool, self.mean = 0, data[:4], [data[4], data[5]], torch.zeros(8)
    def advance(self):
        self.level += 1
        self.part = data[8 * self.level :][:4]
        self.pool.append(data[6])
        del self.pool[0]
        self.mean.add_(1)
    def batch(self):
        return self.part + sum(self.pool) + self.mean + self.level
curriculum = Curriculum()
state = phalanx.State(model=model, optim=optim)
"""
TRAINS = """
for step in range(state.step, 12):
    train(curriculum.batch())
    state.commit()
    if step == 11:
        curriculum.advance()
"""


def test_an_attribute_that_was_a_view_of_the_data_is_restored_without_writing_to_the_data(run):
    first, second = run(MAKES + TRAINS), run(MAKES)
    mean, pool = second["curriculum"].mean, second["curriculum"].pool
    second["state"]._checks.variables.reinstate(copy.deepcopy(first["state"]._checks.variables.capture()), False)
    assert torch.equal(second["data"], first["data"])
    assert torch.equal(second["curriculum"].batch(), first["curriculum"].batch())
    assert second["curriculum"].mean is mean
    assert second["curriculum"].pool is pool


def test_an_object_that_has_been_replaced_by_a_new_one_is_left_as_it_is_made(run):
    renews = "for epoch in state.epochs(1):" + textwrap.indent(TRAINS, "    ") + "    curriculum = Curriculum()"
    first, second = run(MAKES + renews), run(MAKES)
    second["state"]._checks.variables.reinstate(first["state"]._checks.variables.capture(), False)
    assert torch.equal(second["curriculum"].batch(), first["curriculum"].batch())


def test_a_late_counter_is_saved_for_each_object_of_a_list(run):
    makes = MAKES.replace("curriculum = Curriculum()", "courses = [Curriculum(), Curriculum()]")
    trains = TRAINS.replace("curriculum.batch()", "sum(each.batch() for each in courses)")
    first, second = run(makes + trains.replace("curriculum.", "courses[1].")), run(makes)
    second["state"]._checks.variables.reinstate(copy.deepcopy(first["state"]._checks.variables.capture()), False)
    assert [each.level for each in second["courses"]] == [0, 1]
