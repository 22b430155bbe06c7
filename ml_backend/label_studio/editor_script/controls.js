// The roles of an Image tag's control tags and tools. The rules match `labeling_config.py`.

const OUTPUT_TYPES = ["polygonlabels", "polygon", "brushlabels", "brush"]; // in order of preference

export function isStrokeControl(control) {
  const labels = control.type === "brushlabels" ? control.tiedChildren : [];
  return labels.length > 0 && labels.every((label) => /^(in|ex)clude$/i.test(label.value));
}

/** Return the string that results store for `label`. */
export function getResultValue(label) {
  return label.alias || label.value;
}

export function isSameClass(first, second) {
  return first?.toLowerCase() === second?.toLowerCase();
}

/** Return the label of `controls` with the display name `className`, preferring the same case. */
export function findLabel(controls, className) {
  const labels = controls.flatMap((control) => control.tiedChildren);
  return (
    labels.find((label) => label.value === className) ?? labels.find((label) => isSameClass(label.value, className))
  );
}

export class ImageControls {
  constructor(image) {
    const controls = image.annotation.toNames.get(image.name) ?? [];
    const findControls = (type) => controls.filter((control) => control.type === type && !isStrokeControl(control));
    const labelsControls = findControls("labels");

    this.toolManager = image.getToolsManager();
    this.outputs = OUTPUT_TYPES.map(findControls).find((matches) => matches.length) ?? [];
    this.outputsPolygons = Boolean(this.outputs[0]?.type.startsWith("polygon"));
    /** The controls that store the class of an output region. */
    this.classControls = this.outputs[0]?.isLabeling ? this.outputs : labelsControls.slice(0, 1);
    /** The Labels tag that selects the class of a prompt, if there is one. */
    this.selector = labelsControls.find((control) =>
      control.tiedChildren.some((label) => findLabel(this.classControls, label.value)),
    );
    this.polygonLabels = findControls("polygonlabels");
    /** The controls that show the active class. */
    this.classRows = this.selector ? [this.selector] : this.polygonLabels;
    this.strokeControls = controls.filter(isStrokeControl);
    this.attributeControls = labelsControls.filter((control) => control !== this.selector);
    /** Other controls with classes, as in a SAM config. They keep their own behavior. */
    this.toolLabels = ["keypointlabels", "rectanglelabels", "brushlabels"].flatMap(findControls);

    const smartTools = this.toolManager.allTools().filter((tool) => tool.dynamic);
    this.clickTools = smartTools.filter((tool) => tool.toolName === "KeyPointTool");
    this.boxTool = smartTools.find((tool) => tool.toolName === "RectangleTool");
  }

  get isSupported() {
    return this.outputs.length > 0 && (this.clickTools.length > 0 || Boolean(this.boxTool));
  }

  /** Return the label that the annotator sees for `className`. */
  findVisibleLabel(className) {
    return findLabel([...this.classRows, ...this.classControls, ...this.toolLabels], className);
  }

  /** Return the string that results store for `className`. */
  getStoredClass(className) {
    const label = findLabel(this.classControls, className);
    return label ? getResultValue(label) : className;
  }

  getDefaultClass() {
    const labels = [...this.classRows, ...this.classControls].flatMap((control) => control.tiedChildren);
    return (labels.find((label) => label.initiallySelected) ?? labels.find((label) => label.value))?.value ?? null;
  }

  /** Return the display name of the class that `region` stores, or null. */
  getRegionClass(region) {
    const result = region.results.find(({ from_name: control }) => this.classControls.includes(control));
    return result?.tag?.value ?? null;
  }

  /** Return the script's mode for one of the editor's tools, or null if the tool is not the script's concern. */
  getMode(tool) {
    if (this.clickTools.includes(tool)) {
      return this.clickTools.length > 1 && tool === this.clickTools.at(-1) ? "extreme" : "inside";
    }
    if (tool && tool === this.boxTool) return "box";
    return this.outputsPolygons && this.outputs.includes(tool?.control) ? "manual" : null;
  }

  /** Return the editor's tool that is selected during `mode`. */
  getTool(mode, className) {
    if (mode === "manual") {
      const control = findLabel(this.polygonLabels, className)?.parent ?? this.outputs[0];
      return this.toolManager.allTools().find((tool) => !tool.dynamic && tool.control === control);
    }
    if (mode === "box") return this.boxTool;
    return (mode === "extreme" ? this.clickTools.at(-1) : this.clickTools[0]) ?? this.boxTool;
  }
}
