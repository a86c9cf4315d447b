import js from "@eslint/js";

export default [
  { ignores: ["**/target/"] },
  js.configs.recommended,
  // tsc knows which globals exist.
  { rules: { eqeqeq: "error", "no-undef": "off", "no-var": "error", "prefer-const": "error" } },
];
