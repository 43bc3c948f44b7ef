// The Python module, which backend.py wraps.
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "device.h"
#include "instruction_sets.h"
#include "quantize.h"

namespace samebit {
namespace {

nb::ndarray<nb::numpy, std::uint8_t> zeros(Index bytes, bool huge_pages) {
  require_within(bytes, 0, Index(1) << 56, "the size in bytes");
  auto* memory = new Memory(allocate(bytes, huge_pages));
  const nb::capsule owner(memory, [](void* held) noexcept { delete static_cast<Memory*>(held); });
  return {memory->get(), {size_t(bytes)}, owner};
}

// Both probes return how much work they did.
Index probe_memory(Device& device, nb::handle array) {
  constexpr Index kItemBytes = 256 << 10;
  Buffers buffers;
  Index floats;
  const Probe op{
      reinterpret_cast<const char*>(buffers.list<const float>(array, "the array", 0, &floats)),
      kItemBytes};
  const Index items = floats * sizeof(float) / kItemBytes;
  device.run_now([&](Schedule& schedule) {
    schedule.add("probe", device.kernels.probe_memory, op, items, kUnitCycles, 64);
  });
  return items * kItemBytes;
}

Index probe_multiply(Device& device, nb::handle factors, bool integers) {
  const MultiplyProbe probe =
      integers ? device.quantized.probe_multiply : device.kernels.probe_multiply;
  Buffers buffers;
  const Probe op{
      reinterpret_cast<const char*>(buffers.list<const float>(factors, "factors", 2 * kLanes)),
      10'000};
  const Index items = 256 * device.threads;
  device.run_now([&](Schedule& schedule) {
    schedule.add("probe", probe.kernel, op, items, kUnitCycles, 64);
  });
  return items * op.size * probe.operations;
}

}  // namespace
}  // namespace samebit

NB_MODULE(_native, module) {
  using namespace samebit;
  nb::set_leak_warnings(false);  // a host may exit with an engine open
  module.def("available_isas", available_isas).def("zeros", zeros);
  bind_quantize(module);
  nb::class_<Matrix>(module, "Matrix");
  nb::class_<KvCache>(module, "KvCache");
  nb::class_<Program>(module, "Program");
  nb::class_<Batch>(module, "Batch")
      .def(nb::init<Index, nb::object>())
      .def("set", &Batch::set, nb::arg("slots"), nb::arg("starts"), nb::arg("counts"))
      .def_ro("positions", &Batch::positions)
      .def_prop_ro("rows", [](nb::handle self) { return nb::borrow(self); })
      .def_prop_ro("count", &Batch::rows);

  nb::class_<Device> device(module, "Device");
  device.def(nb::init<const std::string&, Index, const std::string&, const std::string&>())
      .def("close", &Device::close)
      .def("start_recording", &Device::start_recording)
      .def("finish_recording", &Device::finish_recording, nb::keep_alive<0, 1>())
      .def("run", &Device::run)
      .def("start_profile", &Device::start_profile)
      .def("finish_profile", &Device::finish_profile)
      .def("probe_memory", probe_memory)
      .def("probe_multiply", probe_multiply);
  bind_forward_ops(device);
  bind_attention_ops(device);
  bind_expert_ops(device);
  bind_recurrent_ops(device);
  bind_low_rank_ops(module, device);
  bind_output_ops(device);
}
