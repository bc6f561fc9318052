package org.pytorch.executorch;

import java.util.Arrays;
import java.util.Base64;
import java.util.Scanner;
import java.util.stream.Collectors;

/**
 * Takes the place of ExecuTorch's Module when the Kotlin app runs, since the real one needs Android. It prints each
 * call, which test_apps.py makes on the wheel's runtime, and reads the outputs from standard input.
 */
public class Module {
  private static final Scanner ANSWERS = new Scanner(System.in);
  private static int count = 0;
  private final int number = count++;
  private final String path;

  private Module(String path) {
    this.path = path;
  }

  public static Module load(String path) {
    return new Module(path);
  }

  public void loadMethod(String name) {}

  public void destroy() {}

  public EValue[] execute(String name, EValue... inputs) {
    String method = Base64.getEncoder().encodeToString(name.getBytes(java.nio.charset.StandardCharsets.UTF_8));
    String values = Arrays.stream(inputs).map(Module::write).collect(Collectors.joining(" "));
    System.out.println("call " + number + " " + path + " " + method + " " + values);
    return Arrays.stream(ANSWERS.nextLine().split(" ")).map(Module::read).toArray(EValue[]::new);
  }

  private static String write(EValue value) {
    if (value.isTensor()) return "tensor:" + Base64.getEncoder().encodeToString(value.toTensor().toByteArray());
    return "json:" + (value.isInt() ? "" + value.toInt() : value.isBool() ? "" + value.toBool() : "" + value.toDouble());
  }

  /** Reads TYPE:NUMBERS:SHAPE, in which the lists have commas. */
  private static EValue read(String text) {
    String[] parts = text.split(":", -1);
    double[] numbers = parse(parts[1]);
    long[] whole = Arrays.stream(numbers).mapToLong(x -> (long) x).toArray();
    long[] shape = Arrays.stream(parse(parts[2])).mapToLong(x -> (long) x).toArray();
    float[] floats = new float[numbers.length];
    byte[] bytes = new byte[numbers.length];
    for (int i = 0; i < numbers.length; i++) {
      floats[i] = (float) numbers[i];
      bytes[i] = (byte) whole[i];
    }
    return switch (parts[0]) {
      case "int" -> EValue.from(whole[0]);
      case "float" -> EValue.from(numbers[0]);
      case "torch.uint8" -> EValue.from(Tensor.fromBlobUnsigned(bytes, shape));
      case "torch.int64" -> EValue.from(Tensor.fromBlob(whole, shape));
      case "torch.float32" -> EValue.from(Tensor.fromBlob(floats, shape));
      default -> throw new IllegalArgumentException(parts[0]);
    };
  }

  private static double[] parse(String list) {
    return Arrays.stream(list.split(",")).filter(x -> !x.isEmpty()).mapToDouble(Double::parseDouble).toArray();
  }
}
