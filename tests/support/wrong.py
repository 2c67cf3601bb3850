"""Back ends with a fault put in."""

import dataclasses


class Faulty:
    """Another back end under a name of its own. `fault` runs on the packed tensors, and `on_load` for the kernels."""

    def __init__(self, name, backend, fault=None, on_load=None):
        self.name, self.backend, self.fault, self.on_load = name, backend, fault, on_load
        self.packs = 0

    def __getattr__(self, name):
        return getattr(self.backend, name)

    def load_kernels(self, problem):
        (self.on_load or self.backend.load_kernels)(problem)

    def plan(self, problem, current=None):
        packing = self.backend.plan(problem, current)

        def write(packed):
            self.packs += 1
            packing.write(packed)
            if self.fault:
                self.fault(packed)

        return dataclasses.replace(packing, write=write)


def misplace_an_expert(packed):
    packed[0][-1] = packed[0][0]


def lose_a_few_codes(packed):
    codes = packed[0][-1].flatten()
    codes[-len(codes) // 8 :] = 0


def write_nan(packed):
    packed[0][-1].flatten()[0] = 0xFF


def crash(_):
    raise RuntimeError("the driver said no")
