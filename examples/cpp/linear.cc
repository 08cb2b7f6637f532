// Usage: linear [HOST:PORT]
#include <array>
#include <iostream>

#include "ballast/client.h"

int main(int argc, char** argv) {
  using ballast::client::Tensor;
  constexpr auto kF32 = ballast::v1::DATA_TYPE_F32;
  const std::array<float, 6> w = {1, 2, 3, 4, 5, 6};
  const std::array<float, 3> x = {1, 10, 100};

  ballast::client::Client client(argc > 1 ? argv[1] : "127.0.0.1:50051");
  const auto weight = client.Upload("w", Tensor::View(kF32, {2, 3}, w));
  const auto reply = weight.ok() ? client.Linear(Tensor::View(kF32, {3}, x), "w") : weight.status();
  if (!reply.ok()) {
    std::cerr << reply.status() << "\n";
    return 1;
  }
  const auto y = reply->outputs[0].values<float>();
  std::cout << y[0] << " " << y[1] << "\n";  // 321 654
}
