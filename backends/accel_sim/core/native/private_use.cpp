// A device in torch's PrivateUse1 slot, which is where a vendor's package puts its own.
#define SIM_DEVICE PrivateUse1

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <torch/version.h>
#if TORCH_VERSION_MINOR < 7
#include <ATen/core/GeneratorForPrivateuseone.h>
#endif

#include "simulator.h"

namespace sim {

struct Hooks final : CommonHooks<at::PrivateUse1HooksInterface> {
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    resize_storage(storage, size);
  }
};

void claim_device() {
  static auto* hooks = new Hooks;
  at::RegisterPrivateUse1HooksInterface(hooks);
#if TORCH_VERSION_MINOR < 7  // torch.Generator(device) does not ask the hooks yet.
  at::_GeneratorRegister([](c10::DeviceIndex index) { return hooks->getNewGenerator(index); });
#endif
}

}  // namespace sim
