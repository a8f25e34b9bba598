// RUN: itc-opt %s --inline | filecheck %s

// CHECK-NOT: @activation
func.func private @activation(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0 = itc.relu %x : tensor<2xf32>
  func.return %0 : tensor<2xf32>
}

func.func private @twice(%x: tensor<2xf32>) -> (tensor<2xf32>, tensor<2xf32>) {
  %0 = func.call @activation(%x) : (tensor<2xf32>) -> tensor<2xf32>
  func.return %0, %x : tensor<2xf32>, tensor<2xf32>
}

// CHECK-LABEL: @nested(
// CHECK-NEXT: itc.relu %x
// CHECK-NEXT: itc.sub %{{.*}}, %x
func.func @nested(%x: tensor<2xf32>) -> tensor<2xf32> {
  %0, %1 = func.call @twice(%x) : (tensor<2xf32>) -> (tensor<2xf32>, tensor<2xf32>)
  %2 = itc.sub %0, %1 : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
  func.return %2 : tensor<2xf32>
}
