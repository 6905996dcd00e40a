// ESLint's rules for the dashboard. CommonJS, because only `require` finds the packages through NODE_PATH.
const { configs } = require("@eslint/js");
const { browser } = require("globals");

module.exports = [{ ignores: ["**/vendor/"] }, configs.recommended, { languageOptions: { globals: browser } }];
